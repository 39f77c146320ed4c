"""The generator and the discriminator. Tensors have the names that they have in snapshots."""
