"""Scoring, tuning and calibrating a recipe, on arrays alone."""
