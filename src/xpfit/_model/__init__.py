"""The call that fits, and the result that it returns."""
