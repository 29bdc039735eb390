from torch import vstack as pile


class Bank:
    rows = None

    def add(self, batch):
        if self.rows is None:
            self.rows = batch
        else:
            self.rows = pile((self.rows, batch))  # growing-concat

    def spread(self):
        return self.rows.std().item()
