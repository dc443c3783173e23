"""Tools that show what the compiler did."""
