"""Places on a round Earth. Latitudes and longitudes are in degrees, and lengths in km."""

from typing import Any

import numpy as np

RADIUS = 6371.0088  # The mean one.
RADIAN = np.pi / 180


def arc(lat: Any, lon: Any, other_lat: Any, other_lon: Any) -> Any:
    """The great circle, in the very steps of knn._arc. Exactly 0 at a pole, and between 180 east and west."""
    around = np.abs(lon - other_lon)
    north, east = (
        np.sin(np.abs(lat - other_lat) * (RADIAN / 2)),
        np.sin(np.minimum(around, 360 - around) * (RADIAN / 2)),
    )
    widths = np.sin((90 - np.abs(lat)) * RADIAN) * np.sin((90 - np.abs(other_lat)) * RADIAN)
    return 2 * RADIUS * np.arcsin(np.sqrt(np.minimum(north * north + widths * (east * east), 1.0)))


def points(places: np.ndarray) -> np.ndarray:
    """From (..., 2) to (..., 3). The straight line between two is never longer than their arc."""
    lat, lon = np.moveaxis(places * RADIAN, -1, 0)
    return RADIUS * np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def places(points: np.ndarray) -> np.ndarray:
    """Those that lie straight above these points."""
    x, y, z = np.moveaxis(points, -1, 0)
    return np.stack([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)], axis=-1) / RADIAN


def possible(places: np.ndarray) -> np.ndarray:
    return np.asarray((np.abs(places) <= (90, 180)).all(axis=-1))
