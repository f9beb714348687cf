"""The equilibrium transformer, with its derivatives written out by hand."""
