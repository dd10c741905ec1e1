"""Small types that several packages share. It imports none of them."""
