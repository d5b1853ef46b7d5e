"""Inference with a trained model: recognition, feature extraction and active learning."""
