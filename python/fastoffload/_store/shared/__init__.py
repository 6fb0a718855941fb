"""What the ranks of a job hold in common, and how they change it together."""
