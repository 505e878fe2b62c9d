"""MPLite's data flags, report sections, serving and table."""
