"""Request and response models: the only service code that the client imports."""
