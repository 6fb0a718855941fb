"""Parameters and gradients as user code sees them."""
