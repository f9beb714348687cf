"""What runs in the processes of the script under test."""
