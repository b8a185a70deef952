"""How each family builds its layers from transformers' classes. These modules import torch."""
