"""What each storage would cost a model, on the user's own call."""
