"""Object storage. Its libraries load when a bucket is first used."""
