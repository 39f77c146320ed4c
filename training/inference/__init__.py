"""What the commands do with a trained network: draw, film, edit, project and measure."""
