"""What a rank keeps in the store: its packed weights and its recorded graphs."""
