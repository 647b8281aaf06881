"""Global tensors: they have the plain tensor's shape and meaning, while each rank stores one range of them."""
