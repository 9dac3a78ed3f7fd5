team:
  type: choice
  instructions: Which team should handle this message?
  criteria:
    billing: Charges, invoices and refunds
    delivery: Late, lost or damaged parcels
    login: Passwords and locked accounts
