"""What one process needs from its machine: the device, memory, disk, random number generators and signals."""
