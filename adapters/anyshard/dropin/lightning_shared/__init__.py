"""What the packages `lightning`, `pytorch_lightning` and `lightning_fabric` share. It imports none of them."""
