"""Did training hurt anything else? The trained model against its base, on prompts from outside the task."""
