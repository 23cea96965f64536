"""What lets stored runs go on under later releases."""
