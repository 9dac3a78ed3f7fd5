secret:
  type: noul
  instructions: Is this about a password or a PIN?
