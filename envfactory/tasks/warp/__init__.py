"""Physics and rendering of batched MuJoCo tasks on MuJoCo Warp."""
