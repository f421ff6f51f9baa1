"""Turns the plan that a user wrote into the plan that runs."""
