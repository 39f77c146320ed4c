"""What the commands do with a trained network: draw stills and films, edit, project, convert and measure."""
