"""What is planned, measured and stored. Standard library only."""
