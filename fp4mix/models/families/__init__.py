"""What each family of models declares: the roles of its tensors."""
