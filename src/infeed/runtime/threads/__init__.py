"""Running streams and tasks on threads."""
