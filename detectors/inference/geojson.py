"""Detections as GeoJSON features (RFC 7946)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detectors.data.scenes import Scene
from detectors.inference.predictor import Detections

_DECIMALS = 8  # Of a degree: about a millimetre.


def features(
    scene: Scene, found: Detections, class_names: Sequence[str]
) -> list[dict[str, Any]] | None:
    """A polygon for each box, or None if the scene has no place on the Earth."""
    if scene.locate is None or not len(found.boxes):
        return None if scene.locate is None else []
    corners = found.boxes[:, [[0, 1], [0, 3], [2, 3], [2, 1], [0, 1]]].astype(float)
    places = scene.locate(np.concatenate([corners[:, [0, 2]].mean(1, keepdims=True), corners], 1))
    # The centre lies in -180..180, and the corners stay beside it, even across the meridian.
    places[:, 0, 0] = (places[:, 0, 0] + 180) % 360 - 180
    places[..., 0] = np.unwrap(places[..., 0], period=360)
    # Rings must run anticlockwise, and a radar's picture is a mirror image of the ground.
    clockwise = np.linalg.det(places[:, 1:3] - places[:, :1]) < 0
    places[clockwise, 1:] = places[clockwise, :0:-1]
    rows = zip(places.round(_DECIMALS).tolist(), *(part.tolist() for part in found), strict=True)
    return [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {
                "label": class_names[label],
                "score": round(score, 6),
                "box": [round(side, 2) for side in box],
                "longitude": centre[0],
                "latitude": centre[1],
            },
        }
        for (centre, *ring), box, score, label in rows
    ]
