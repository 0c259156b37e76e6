"""The networks as torch modules. Serving an fp32 or int8 model on a CPU does not import them."""
