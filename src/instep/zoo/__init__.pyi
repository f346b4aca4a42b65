from .config import Config as Config
from .models import digits_cnn as digits_cnn
from .models import mnist_cnn as mnist_cnn
from .pretrained import load_pretrained as load_pretrained
from .resnet import cifar_resnet as cifar_resnet
from .resnet import imagenet_resnet as imagenet_resnet
from .runner import run as run
