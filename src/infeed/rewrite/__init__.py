"""Pure plan-to-plan rules."""
