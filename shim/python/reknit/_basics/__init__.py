"""What every other package uses, and what needs none of them."""
