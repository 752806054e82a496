"""Running a trained model: prediction, tiling, drawing and video."""
