"""Host resources, GPU devices and the memory that a model needs on them."""
