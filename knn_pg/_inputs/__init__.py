"""What users hand us, as typed columns: files, frames and query rows."""
