"""Finding each user's candidates in a catalogue."""
