"""Spaces, policies, the MDP and its recursions. Nothing here reads or writes files."""
