"""Published models: their files, and KerasHub's architectures with their weights streamed in and out."""
