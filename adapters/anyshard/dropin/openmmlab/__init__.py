"""What the drop-ins for mmcv 1.x and mmengine share. Nothing here imports either package."""
