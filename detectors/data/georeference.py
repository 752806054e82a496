"""From a raster's pixels to longitude and latitude."""

from collections.abc import Callable
from typing import Any

import numpy as np
import rasterio.warp
from rasterio.control import GroundControlPoint
from rasterio.transform import AffineTransformer, GCPTransformer

from detectors.errors import UserError, first_line


def locator(dataset: Any, orientation: int) -> Callable[[np.ndarray], np.ndarray] | None:
    """For points (..., 2) on the upright picture. None if the file has no place on the Earth."""
    affine, size = dataset.transform, np.array([dataset.width, dataset.height])
    controls, system = dataset.gcps if affine.is_identity else ([], dataset.crs)
    if not system or not (system.is_geographic or system.is_projected):
        return None

    def locate(points: np.ndarray) -> np.ndarray:
        # The file's coordinates are those of its stored pixels, so `turn_upright` is undone.
        stored = points.reshape(-1, 2)[:, :: -1 if orientation > 4 else 1]
        mirrored = orientation in (2, 3, 7, 8), orientation in (3, 4, 6, 7)
        x, y = np.where(mirrored, size - stored, stored).T
        try:
            with rasterio.Env():  # Or GDAL would print its errors too.
                with _spline(controls, system) if controls else AffineTransformer(affine) as grid:
                    x, y = grid.xy(y, x, offset="ul")
                places = np.transpose(rasterio.warp.transform(system, "OGC:CRS84", x, y))
            if not (np.abs(places) <= (720, 90)).all():
                raise ValueError("they lie off the Earth")
        except Exception as error:  # GDAL's have no public type.
            raise UserError(f"its coordinates are of no use: {first_line(error)}") from None
        return places.reshape(points.shape)

    return locate


def _spline(controls: list[Any], system: Any) -> Any:
    """A thin-plate spline meets every control point. GDAL's default, a polynomial, does not."""
    table = np.array([(one.row, one.col, one.x, one.y) for one in controls])
    if np.linalg.matrix_rank(table[:, :2] - table[0, :2]) < 2:
        raise ValueError("the ground control points are too few, or all in one line")
    if system.is_geographic:  # Across the 180th meridian, -179 must become 181.
        table[:, 2] = np.unwrap(table[:, 2], period=360)
    return GCPTransformer([GroundControlPoint(*row) for row in table], tps=True)
