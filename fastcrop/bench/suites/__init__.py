"""What is timed: one module for each table."""
