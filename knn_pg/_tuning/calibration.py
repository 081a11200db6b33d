"""Fit the calibration of a model's probabilities on cross-validated votes."""

from dataclasses import replace

import numpy as np

from knn_pg._math.calibration import CalibrationSample, VoteFractions, fit_calibration
from knn_pg._recipe.recipe import Recipe
from knn_pg._tuning.validation import Validation, Voting


def calibrate_recipe(recipe: Recipe, validation: Validation) -> Recipe:
    """Return `recipe` with calibration parameters for its k and voting, fitted on the folds of `validation`."""
    voting, examples, samples = Voting.of(recipe), validation.examples, []
    # A copy keeps the shapes that `validation` has fitted for each fold.
    validation = replace(validation, ks=[recipe.k], votings=[voting], advance=lambda query_count: None)
    for block in validation.blocks(recipe):
        has_voters = block.found.positions[:, 0] >= 0
        for index, classes in enumerate(examples.classes):
            true_labels = examples.targets[block.positions, index]
            weigher = validation.get_class_weigher(recipe, index, block.pool.examples.targets[:, index], true_labels)
            votes = VoteFractions.from_votes(
                block.select_target(index, weigher).get_votes(voting, recipe.k), len(classes)
            )
            votes = VoteFractions(*(array[has_voters] for array in votes))
            samples.append(
                CalibrationSample(votes, votes.get_fractions(true_labels[has_voters])[:, np.newaxis], len(classes))
            )
    return replace(recipe, calibration=fit_calibration(samples))
