"""Making frozen weights, and the rules of calls on them."""
