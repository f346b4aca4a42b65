"""`instep verify`: run a program on several replicas and then on one device, and compare the two."""
