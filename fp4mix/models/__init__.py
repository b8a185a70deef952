"""Model families: tensor names, fused groups, and how to run a layer."""
