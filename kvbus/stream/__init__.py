"""What bridges and consumers say to each other. schemas/README.md is the specification."""
