"""The space that `tune` searches, and the KerasTuner oracle that proposes points in it."""
