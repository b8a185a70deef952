"""What the structure of a checkpoint cannot tell, declared for each family of models."""
