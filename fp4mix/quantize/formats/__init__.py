"""The number formats. Each says what a weight may round to, and packs and decodes it."""
