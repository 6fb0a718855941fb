"""Loading a model within the budget, before it is prepared."""
