"""Models, objectives, measures and figures that serve one paper. Its recipe names them."""
