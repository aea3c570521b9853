"""What a pickle would do if it ran: which names it uses, how, and where."""
